"""`temporal=true`: a stream's session, which fuses labels over frames and tracks objects.

The model stays stateless. It returns a label, a confidence and the next best label for each point.
"""

VIEW_INDEX_KEY = "view_index"  # in `session_state`: the argument of `views.transform_to_view`
LEVELLING_ROTATION_KEY = "levelling_rotation"  # in the model's `details`: 3×3, from the cloud's axes to z up
RUNNER_UP_KEY = "runner_up_labels"  # in the model's `arrays`: int16, the class with the second highest logit
