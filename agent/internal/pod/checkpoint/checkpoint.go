// Package checkpoint stores each pod's [podstate.Checkpoint] in a file of its
// own, ROOT/deckhand/pods/UID.json. A pod that has nothing to checkpoint has no file.
//
// The pod's worker is the file's only writer, so a [Store] needs no lock.
package checkpoint

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/record"
)

const formatVersion = 1

// A Store is the folder of the pods' checkpoints.
type Store struct {
	Dir    string
	BootID string
}

// An Entry is what is stored of one pod.
type Entry struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	podstate.Checkpoint
	// Rebooted is set by LoadAll if the entry was written in an earlier boot.
	Rebooted bool `json:"-"`
	// WasRevived is set by LoadAll if it has taken back the termination that the file still has.
	WasRevived bool `json:"-"`
}

func (s Store) file(uid types.UID) record.File[Entry] {
	return record.File[Entry]{Path: filepath.Join(s.Dir, string(uid)+".json"), Version: formatVersion, BootID: s.BootID}
}

// Save replaces a pod's entry atomically.
func (s Store) Save(uid types.UID, entry Entry) error { return s.file(uid).Save(entry) }

// Stopping reports whether the stored entry has a container stopped, by itself or with its pod. Any process may ask.
func (s Store) Stopping(uid types.UID, containerID string) bool {
	entry, _ := s.file(uid).Peek() // With no entry, nothing is being stopped.
	_, killed := entry.Kills[containerID]
	return killed || entry.Termination != nil
}

// Remove deletes a pod's entry, and a damaged one that was set aside.
func (s Store) Remove(uid types.UID) error { return s.file(uid).Remove() }

// LoadAll reads every entry. A damaged one is set aside with a warning; only
// one from a newer release is an error.
//
// No controller replaces a static pod, so one that was evicted, shut down or
// rejected is revived here: after a reboot, or if it had finished stopping.
func (s Store) LoadAll(logger klog.Logger) (map[types.UID]Entry, error) {
	files, err := os.ReadDir(s.Dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	all := map[types.UID]Entry{}
	for _, file := range files {
		name, isEntry := strings.CutSuffix(file.Name(), ".json")
		if !isEntry {
			continue
		}
		entry, sameBoot, err := s.file(types.UID(name)).Load()
		if errors.Is(err, record.ErrNewer) {
			return nil, err
		} else if err != nil {
			logger.Error(err, "Cannot use a pod's checkpoint; it is rebuilt from the runtime")
			continue
		}
		entry.Rebooted = !sameBoot
		endedByNode := entry.Termination != nil && (entry.Termination.Cause == podstate.Disrupted || entry.Termination.Cause == podstate.Rejected)
		if entry.Origin.Static() && endedByNode && (entry.FinalStatus != nil || entry.Rebooted) {
			entry.Checkpoint, entry.WasRevived = entry.Revived(), true
		}
		all[types.UID(name)] = entry
	}
	return all, nil
}

// Damaged returns the pods whose entry was set aside. The file is removed with the rest of its pod.
func (s Store) Damaged() (uids []types.UID) {
	files, _ := os.ReadDir(s.Dir) // LoadAll has reported any error.
	for _, file := range files {
		if name, damaged := strings.CutSuffix(file.Name(), ".json.damaged"); damaged {
			uids = append(uids, types.UID(name))
		}
	}
	return uids
}
