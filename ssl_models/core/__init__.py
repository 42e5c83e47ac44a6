"""What every other part builds on: settings, errors, messages, signals, collectives, output folders and migrations."""
