// Package simulation runs the real pod set, workers, plan and runtime tracker in
// fake time, under seeded random faults. It has only tests.
package simulation
