from firesteel.api.backend import Backend as Backend
from firesteel.api.backend import registered_backend as registered_backend
