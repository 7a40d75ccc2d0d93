// Package handover alone knows the kubelet's private file formats.
package handover

import (
	"encoding/json"
	"fmt"
	"hash/fnv"
	"os"
	"path/filepath"

	"deckhand/internal/atomicfile"
)

// CPUState is the file cpu_manager_state in a root folder. KubeVirt reads it to
// learn whether the node pins CPUs, and a kubelet that takes over starts from it.
type CPUState struct{ RootDir string }

type cpuCheckpoint struct {
	PolicyName    string                       `json:"policyName"`
	DefaultCPUSet string                       `json:"defaultCpuSet"`
	Entries       map[string]map[string]string `json:"entries,omitempty"`
	Checksum      uint32                       `json:"checksum"`
}

// sum is the kubelet's checksum: a hash of its debug print of the struct, with
// the checksum zeroed. Both that and fmt print maps sorted by key.
func (c cpuCheckpoint) sum() uint32 {
	hash := fnv.New32a()
	_, _ = fmt.Fprintf(hash, "(*state.CPUManagerCheckpoint){PolicyName:(string)%s DefaultCPUSet:(string)%s "+
		"Entries:(map[string]map[string]string)%v Checksum:(checksum.Checksum)0}", c.PolicyName, c.DefaultCPUSet, c.Entries)
	return hash.Sum32()
}

func (s CPUState) path() string { return filepath.Join(s.RootDir, "cpu_manager_state") }

// PublishCPUs replaces the file. Exclusive is by pod UID and container name.
func (s CPUState) PublishCPUs(policy, shared string, exclusive map[string]map[string]string) error {
	c := cpuCheckpoint{PolicyName: policy, DefaultCPUSet: shared, Entries: exclusive}
	c.Checksum = c.sum()
	data, err := json.Marshal(c)
	if err != nil {
		return err
	}
	return atomicfile.Write(s.path(), data, 0o600)
}

// Exclusive reads the CPU lists of containers, by pod UID and container name.
// A missing file matches [os.ErrNotExist].
func (s CPUState) Exclusive() (map[string]map[string]string, error) {
	data, err := os.ReadFile(s.path())
	if err != nil {
		return nil, err
	}
	var c cpuCheckpoint
	if err := json.Unmarshal(data, &c); err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", s.path(), err)
	}
	if c.Checksum != c.sum() {
		return nil, fmt.Errorf("%s is damaged or of an unknown release: its checksum does not match", s.path())
	}
	return c.Entries, nil
}
