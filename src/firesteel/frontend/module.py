from firesteel.api.module import restore as restore
