"""Times and checks cases on a device, for the commands `bench`, `tune` and `check`."""
