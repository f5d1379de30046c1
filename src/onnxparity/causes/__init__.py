"""Why two sides part. Each cause is a hypothesis, an experiment that could refute it, and a fix."""
