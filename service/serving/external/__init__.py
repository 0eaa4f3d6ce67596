"""Training with `env.external`, where simulators are clients of the run.

    clients ──HTTP──▶ `Gateway`, in the driver ──▶ `Lanes` ──a socket──▶ `ClientBatch`, in the actor
                                               └─▶ `Trial`, for the episodes of an evaluation

The driver has the port, so the address stays the same when the actor is replaced or moves to another node.
"""
