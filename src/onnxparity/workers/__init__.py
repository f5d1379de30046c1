"""The processes in which runtimes, modules and optimizers run, so that a crash or a hang is a result."""
