"""Control and a host exchange this plain data about sessions, images and storage."""
