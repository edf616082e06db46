"""Making, listing and revoking tokens."""

from fastapi import APIRouter

router = APIRouter(tags=["tokens"])
