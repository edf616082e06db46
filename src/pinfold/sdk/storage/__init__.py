"""This package has drives, snapshots, images and the disk's use."""
