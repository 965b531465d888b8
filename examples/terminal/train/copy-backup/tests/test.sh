#!/bin/bash
holds() { [ "$(cat "$1")" = "The $2 file." ]; }

if holds README other && holds backup.txt backup && holds build.txt backup; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
