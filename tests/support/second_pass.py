"""The microVM pass, `pytest --engine microvm -m microvm`, which repeats tests on the other engine.

`--engine` sets the default engine of every test server, and works with any test. The mark chooses
those whose outcome can depend on it, since an emulated microVM takes seconds to boot.
"""

from fnmatch import fnmatchcase

import pytest

from tests.support.api import Api
from tests.support.server import Server, scaled

CHOSEN = {
    "sandbox/test_commands.py": """
        frames_carry a_terminal_ a_background_child a_daemon_outlives a_missing_ a_timeout_kills
        the_environment sudo_needs a_finished_commands stdin_skips a_full_stdin
        stopping_the_session many_commands""",
    "sandbox/test_whole_output.py": "output_through_a_helper a_daemon_does_not_hold",
    "sandbox/test_files.py": """
        a_gigabyte files_belong the_root_directory a_read_is long_unicode a_directory_comes_back
        a_file_that_was_made_read_only""",
    "sandbox/test_unfinished_uploads.py": "a_stop_leaves so_does_a_crash nor_does_a_fork",
    "sandbox/test_images.py": """
        the_default_user a_directory_of_the_image an_images_own an_image_with_no_files symlinks_""",
    "sandbox/test_isolation.py": """
        host_ a_chroot_escape a_neighbours_files the_api a_symlink sandboxes_leave""",
    "sandbox/test_limits.py": """
        a_memory_hog an_ordinary_kill shared_memory a_fork_ a_slow_reader a_later_failure""",
    "sandbox/test_size.py": "programs_count programs_find",
    "sandbox/test_login_shells.py": "debians_profile an_imported",
    "sandbox/test_long_arguments.py": "the_cli",
    "sandbox/test_shared_memory.py": "a_segment a_sandbox_that so_does",
    "sandbox/test_standard_streams.py": "pipes_open a_terminal no_other",
    "egress/test_submodules.py": "nested_ones",
    "sandbox/test_owners.py": "root_unpacks",
    "sandbox/test_leaks.py": "two_hundred a_launch_that_fails",
    "api/test_sandboxes.py": "create_returns stop_is_final patch_changes",
    "output/test_daemons.py": "logs_shows it_is_kept",
    "state/test_graceful_stop.py": "a_trap_runs a_stop_that what_ignores",
    "state/test_snapshots.py": """
        three_rounds a_write_just_before a_running_sandbox rolling_back_keeps replacing_or_removing
        a_sandboxs_own_disk delete_during_create a_sandbox_that_wrecks""",
    "state/test_fidelity.py": "resuming_and_forking an_export_restores",
    "state/test_drives.py": """
        a_drive_outlives the_lease_is_freed a_reader_sees of_a_hundred_readers a_writer_may_keep
        the_size_limit a_mount_point a_resume_that_cannot_place""",
    "state/test_retention.py": "forks_leave_nothing[[]btrfs-3 a_writer_that_changed_nothing",
    "state/test_recovery.py": "a_restarted_server after_a_kill a_power_cut",
    "state/test_kills.py": "create resume stop_and_commit",
    "operations/test_backup.py": "microvms_resume output_and_the_audit_log",
    "egress/test_clients.py": "clients_reach a_brokered_download git_fails",
    "egress/test_escapes.py": """
        a_direct_address dns_is_no_tunnel private_addresses udp_is_refused neither_a_neighbour""",
    "egress/test_policy.py": "a_change_holds tightening_cuts",
    "egress/test_secrets.py": "root_finds it_is_in_no_export",
    "egress/test_restarts.py": "connections_survive a_killed_gateway",
    "previews/test_previews.py": "a_websocket large_bodies a_page_explains a_forwarded_port",
    "users/test_boundary.py": """
        a_user_gains only_the_administrator each_user_has members_edit a_read_only_member""",
    "users/test_lifecycle.py": "all_of_it_survives a_drive_keeps removing_a_user",
    "users/test_limits.py": "a_user_runs_out a_users_fork_loop a_limit_on_processor_time",
    "users/test_read_only.py": "a_read_only_member a_reader_cannot_change",
    "services/test_running.py": "it_is_restarted it_starts_after they_start_in_order a_stale_pid",
    "services/test_recovery.py": "they_come_back",
    "ssh/test_ssh.py": """
        a_command_gets scp_sftp one_master a_token_gets it_wakes what_a_login a_gigabyte
        no_user_can_plant""",
    "builds/test_steps.py": "mounts_leave a_mount_within a_copy_between an_image_keeps",
    "builds/test_step_guards.py": "a_command_changes_neither",
    "builds/test_trust.py": "a_store_that",
    "transfer/test_commits.py": "commits_keep",
    "openai_agents/test_session.py": "commands_run a_timeout user_applies",
    "pausing/test_contract.py": "*",
    "pausing/test_drives.py": "*",
    "pausing/test_real_programs.py": "*",
    "pausing/test_failures.py": "a_damaged_dump a_paused_sandbox_holds",
    "pausing/test_kills.py": "*",
    "pausing/test_kernels.py": "*",
    "terminals/test_sdk.py": "a_program_drives ctrl_c the_screen_outlasts",
    "terminals/test_cli.py": "job_control every_line",
}
"""For each file in tests/system, how the names of its chosen tests begin, after `test_`."""

_TIMEOUT_S = 1200


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        choices=("container", "microvm"),
        default="container",
        help="the default engine of the test servers",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "microvm: the microVM pass repeats it")
    Server.engine = config.getoption("engine")
    Api.patience_s = scaled(Api.patience_s, microvm=_TIMEOUT_S)


def pytest_itemcollected(item):
    path, _, name = item.nodeid.removeprefix("tests/system/").partition("::test_")
    # The default storage driver is enough: tests/contract has the differences between drivers.
    if "[directory" not in name and any(
        fnmatchcase(name, f"{start}*") for start in CHOSEN.get(path, "").split()
    ):
        item.add_marker(pytest.mark.microvm)


def pytest_collection_modifyitems(config, items):
    if Server.engine == "container":
        return
    left_out = {item for item in items if item.get_closest_marker("container_only")}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        item.add_marker(pytest.mark.timeout(_TIMEOUT_S))


@pytest.fixture(scope="session", autouse=True)
def _toolchain(request):
    """Installed from here, since servers in the made-up internet cannot."""
    if Server.engine == "microvm":
        server = request.getfixturevalue("server")
        engines = server.api.get("/pinfold/v1/engines")["engines"]
        assert [each["name"] for each in engines if each["default"]] == ["microvm"], server.home
        server.cli("setup", "--engine", "microvm", "--try-kvm")
