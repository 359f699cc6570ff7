"""Worker processes and their temporary folder. Nothing here knows a framework."""
