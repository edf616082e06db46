"""Uploads, diffs and applies at the terminal, for any command that holds a `Link`.

    plan = upload.approved_plan(transfers, project, yes=yes)
    with upload.steps() as progress:
        link = transfers.upload(plan, sandbox, progress=progress)
    review.show_diff(link, sandbox, paths)
    return review.report(review.apply(link, sandbox, paths, yes=yes))

Previews and questions go to stderr, and results to stdout. `options` has the flags.
"""
