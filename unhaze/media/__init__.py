"""From one file to one result: `process_file`, and a handler for each media type."""
