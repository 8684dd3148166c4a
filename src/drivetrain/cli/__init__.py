"""The `drivetrain` command."""
