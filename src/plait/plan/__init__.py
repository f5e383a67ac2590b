"""From the pipeline that a user wrote to the one that runs."""
