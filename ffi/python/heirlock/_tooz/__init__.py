"""The driver for OpenStack's tooz. Only its entry point, `heirlock://`, is public."""
