"""The state of one debugged model: its config, graphs, results, selection and events."""
