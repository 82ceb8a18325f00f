"""`soak`: checked traffic among processes that are killed and replaced at random.

`plan` says what is sent, `exchange` sends and checks it, and `member` is the process that does so.
The `supervisor` has no endpoint, so no hang or crash in the library can keep it from reporting.
`soak --weights` has a `weights_member` and a `weights_supervisor`. Both soaks use `processes`.
"""
