"""Creates the users and groups of a manifest, and the workspace that they share."""

from pathlib import PurePosixPath

from agents.sandbox import Manifest

from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox


def user_names(manifest: Manifest) -> list[str]:
    members = [user for group in manifest.groups for user in group.users]
    return [*dict.fromkeys(user.name for user in (*manifest.users, *members))]


async def add_accounts(sandbox: AsyncSandbox, manifest: Manifest) -> None:
    """Add the manifest's users, groups and memberships that the sandbox does not have yet."""
    if names := user_names(manifest):
        present = {"root", *(user.name for user in await sandbox.users.list())}
        for name in names:
            if name not in present:
                await sandbox.users.create(name)
    if manifest.groups:
        members = {group.name: group.members for group in await sandbox.groups.list()}
        for group in manifest.groups:
            if group.name not in members:
                members[group.name] = (await sandbox.groups.create(group.name)).members
            for user in group.users:
                if user.name not in members[group.name]:
                    await sandbox.groups.add_member(group.name, user.name)


async def administrator_uid(sandbox: AsyncSandbox) -> int:
    return int((await sandbox.run(["id", "-u"], check=True)).stdout)


async def make_root(sandbox: AsyncSandbox, manifest: Manifest) -> None:
    """Make the workspace's directory. One from the image or a drive keeps its owner and mode."""
    root = PurePosixPath(manifest.root)
    holds_drive = any(root in PurePosixPath(path).parents for path in sandbox.info.mounts)
    if await sandbox.files.exists(root, sudo=True) and not holds_drive:
        return
    # As in /tmp, each user can add files, and cannot replace another's.
    mode = "1777" if user_names(manifest) else "755"
    script = 'mkdir -p -- "$1" && chown -- "$2" "$1" && chmod -- "$3" "$1"'
    owner = str(await administrator_uid(sandbox))
    await sandbox.run(["sh", "-c", script, "sh", str(root), owner, mode], sudo=True, check=True)
