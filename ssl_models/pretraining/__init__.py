"""What a script needs to pretrain a backbone on images."""
