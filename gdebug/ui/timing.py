"""Profiling for someone who is waiting: fewer runs of a slow model."""

from gdebug.session import Session

_RUNS = 13
"""Of a full profile, in each of up to three sessions."""
_PATIENCE_SECONDS = 4.0


def profile_in_good_time(session: Session, side: str) -> None:
    """A first, rough profile shows at once, and tells how many runs there is time for."""
    runs = int(_PATIENCE_SECONDS / session.profile(side, warmup=0, repeats=1).seconds)
    if runs >= _RUNS:
        session.profile(side)
    elif runs > 3:
        session.profile(side, warmup=0, repeats=runs - 1)
