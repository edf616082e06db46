"""A sandbox's users and groups."""

from fastapi import APIRouter

router = APIRouter(tags=["users"])
