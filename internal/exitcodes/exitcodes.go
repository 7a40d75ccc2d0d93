// Package exitcodes carries a container's exit across a restart of the bundled containerd.
//
// containerd has the shim forget an exited container before it saves the exit code, and at its
// start it does so for every container that exited while it was away. It then reports code 255,
// which fails a job that succeeded. So the shim notes each exit with [Record], and [Restore] puts
// those that containerd lacks into its status files, before its CRI service reads them.
// The shim of release 0.1.0 notes nothing, and [RestoreFromBundles] serves its containers.
package exitcodes

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"deckhand/internal/atomicfile"
)

// exitFile lies in CRI's volatile folder for the container, and so goes with the container or a reboot.
const exitFile = "deckhand-exit.json"

// An Exit is the end of a container whose program was started.
type Exit struct {
	StartedAt  time.Time `json:"startedAt"`
	FinishedAt time.Time `json:"finishedAt"`
	Code       int32     `json:"code"`
}

// criFolder is that of CRI's containers, below containerd's root or state folder.
func criFolder(base string) string {
	return filepath.Join(base, "io.containerd.grpc.v1.cri", "containers")
}

// Record notes the exit of the task in a bundle, STATE/PLUGIN/NAMESPACE/ID. A task that is not CRI's is ignored.
func Record(bundle string, exit Exit) error {
	text, err := json.Marshal(exit)
	if err != nil {
		return err
	}
	err = os.WriteFile(filepath.Join(criFolder(filepath.Join(bundle, "../../..")), filepath.Base(bundle), exitFile), text, 0o600)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Restore takes containerd's root and state folders. It leaves a status that it cannot read as it is.
func Restore(root, state string) error {
	containers, _ := os.ReadDir(criFolder(state)) // There is no folder before the first container.
	var failures []error
	for _, container := range containers {
		err := restore(filepath.Join(criFolder(state), container.Name(), exitFile), filepath.Join(criFolder(root), container.Name(), "status"))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			failures = append(failures, fmt.Errorf("container %s: %w", container.Name(), err))
		}
	}
	return errors.Join(failures...)
}

// status is the whole of version v1 of the file that CRI keeps for a container. Times are in nanoseconds.
type status struct {
	Version                          string
	Pid                              uint32
	CreatedAt, StartedAt, FinishedAt int64
	ExitCode                         int32
	Reason, Message                  string
	Resources                        json.RawMessage
}

func restore(exitPath, statusPath string) error {
	var exit Exit
	if err := read(exitPath, &exit); err != nil {
		return err
	}
	return saveExit(statusPath, exit)
}

// saveExit adds an exit to a status that has none. An exit with no StartedAt may
// be that of a start which failed, so it counts only if the status has a start.
func saveExit(statusPath string, exit Exit) error {
	var saved status
	if err := read(statusPath, &saved); err != nil || saved.FinishedAt != 0 {
		return err
	}
	if saved.Version != "v1" {
		return fmt.Errorf("%s has the unknown version %q", statusPath, saved.Version)
	}
	if saved.StartedAt == 0 {
		if exit.StartedAt.IsZero() {
			return nil
		}
		saved.StartedAt = exit.StartedAt.UnixNano()
	}
	saved.Pid, saved.FinishedAt, saved.ExitCode = 0, exit.FinishedAt.UnixNano(), exit.Code
	text, err := json.Marshal(saved)
	if err != nil {
		return err
	}
	return atomicfile.Write(statusPath, text, 0o600)
}

func read[Value Exit | bundleExit | status](path string, into *Value) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, into)
}
