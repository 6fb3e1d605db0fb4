mean=$(sh mean.sh 2 4 6)
[ "$mean" = 4 ] && echo "ok" || { echo "FAILED: the mean of 2 4 6 is 4, not $mean"; exit 1; }
