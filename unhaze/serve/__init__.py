"""The HTTP endpoint on Ray Serve.

A request first passes the middleware in `gate`, inside Serve's proxy, which checks its token and buffers its
body. It then goes to a replica, whose `routes` call `process_file`.
"""
