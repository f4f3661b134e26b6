# One image for the server and the workers. From the repository's root:
#   docker build -f configs/Dockerfile -t waypost .
# To add your own code:
#   FROM waypost
#   COPY my_app.py /app/
#   ENV WAYPOST_APP=/app/my_app.py

FROM python:3.13-slim AS build
ARG EXTRAS=postgres,redis,documents,mcp,otel,oidc,notify,openai,anthropic,google,deepseek
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY waypost waypost
RUN python -m venv /opt/waypost && /opt/waypost/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.13-slim
RUN useradd --uid 10001 --create-home waypost
COPY --from=build /opt/waypost /opt/waypost
WORKDIR /app
COPY configs/sample_app.py ./
ENV PATH=/opt/waypost/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=/home/waypost \
    WAYPOST_APP=/app/sample_app.py
USER 10001
EXPOSE 8000
ENTRYPOINT ["waypost"]
CMD ["serve", "--host", "0.0.0.0"]
