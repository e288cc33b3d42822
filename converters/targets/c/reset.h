/* The includer defines NAMED, and MODEL_RECORD with the field `has_state`. The next run then clears the state on the device. */
#ifdef MODEL_STATE_BYTES
void NAMED(reset_state)(MODEL_RECORD *self) {
    if (!self) return;
    self->has_state = 0;
#ifdef MODEL_CONTEXT_LENGTH
    forget_context(&self->language);
#endif
}
#endif
