"""What a run says and logs as it goes."""
