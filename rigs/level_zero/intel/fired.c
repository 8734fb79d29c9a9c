// Goes in front of the real loader, which supplies every other function. With no GPU nothing runs,
// so every event counts as fired, and nothing waits for work.

int zeEventQueryStatus(void *event) { return 0; }

int zeEventHostSynchronize(void *event, unsigned long timeout) { return 0; }

int zeDeviceSynchronize(void *device) { return 0; }

// Intel's driver waits for a list's work before it destroys the list.
int zeCommandListDestroy(void *list) { return 0; }
