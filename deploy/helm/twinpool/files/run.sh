# Runs the router, given as the arguments, where stop.sh can find it.
trap : TERM
sh -c 'echo $$ > "${TMPDIR:-/tmp}/twinpool.pid" && exec "$@"' router "$@"
# KubeRay replaces only a job that has failed, and an evicted router must be replaced.
exit 1
