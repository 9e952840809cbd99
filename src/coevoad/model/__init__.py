"""What a model holds, the format of its folder, and migrations from earlier formats."""
