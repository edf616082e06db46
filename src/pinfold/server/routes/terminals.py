"""Terminals that outlive their clients."""

from fastapi import APIRouter

router = APIRouter(tags=["terminals"])
