"""A request, from its validation to the judging of its tokens. It knows no device, socket or scheduler."""
