"""Every driver beside its bare connection, with options and large inputs."""
