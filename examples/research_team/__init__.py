"""A supervisor and three workers, who answer a question from a folder of documents."""
