# Zensical builds the manual from this file: `make docs`.
site_name: Waypost
use_directory_urls: false # So that the built site opens from the disk.
theme:
  font: false # No page loads anything from another host.
  features: [content.code.copy, navigation.sections]
validation: false # Some links lead out of docs/, to examples and configs. tests/test_docs.py checks them all.
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - Start: [tutorial.md, quickstart.zh.md, from-create-agent.md, promises.md]
  - Build: [agents.md, tools.md, mcp.md, approvals.md, approvers.md, teams-and-workflows.md,
      time.md, undo.md, fan-out.md, memory.md, knowledge.md, models.md, evals.md]
  - Operate: [serving.md, embedding.md, identity.md, console.md, langgraph-clients.md, deploying.md, scaling.md,
      inspecting.md, observing.md]
  - Look up: [reference.md, command-line.md, settings.md, values.md, glossary.md]
  - Understand: [architecture.md, testing.md, benchmarks.md, measurements.md]
