"""`session.choose_faster()` over all passes and stages."""
