package csi

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	storagev1 "k8s.io/api/storage/v1"

	"deckhand/internal/atomicfile"
	"deckhand/internal/fdlimit"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

const recordName = "vol_data.json"

// A record is a vol_data.json, in the kubelet's format.
type record struct {
	AttachmentID string                        `json:"attachmentID,omitempty"`
	Driver       string                        `json:"driverName"`
	NodeName     string                        `json:"nodeName,omitempty"`
	MountContext string                        `json:"seLinuxMountContext,omitempty"`
	Name         string                        `json:"specVolID,omitempty"`
	Handle       string                        `json:"volumeHandle"`
	Mode         storagev1.VolumeLifecycleMode `json:"volumeLifecycleMode,omitempty"`
}

// save writes the record into dir, and reports whether that folder is new.
func (r record) save(dir string) (created bool, err error) {
	data, err := json.Marshal(r)
	if err != nil {
		return false, err
	}
	data = append(data, '\n')
	path := filepath.Join(dir, recordName)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return false, nil
	}
	created = !volume.Exists(dir)
	if err := os.MkdirAll(dir, volume.DirMode); err != nil {
		return created, err
	}
	return created, atomicfile.Write(path, data, 0o644)
}

// errNoRecord means that a record is missing or damaged, and not just unreadable for now.
var errNoRecord = errors.New("no valid " + recordName)

func loadRecord(dir string) (record, error) {
	data, err := os.ReadFile(filepath.Join(dir, recordName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		return record{}, err
	}
	var r record
	if json.Unmarshal(data, &r) != nil || r.Handle == "" || volume.CheckDriverName(r.Driver) != nil {
		return record{}, errNoRecord
	}
	return r, nil
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// AttachmentID returns the name of the VolumeAttachment of a volume on a node.
func AttachmentID(ref volume.Ref, node string) string {
	return "csi-" + digest(ref.Handle+ref.Driver+node)
}

func (p *Plugin) attachmentID(ref volume.Ref) string {
	return AttachmentID(ref, p.NodeName)
}

func (p *Plugin) pluginDir(names ...string) string {
	return p.Root.Join("plugins", "kubernetes.io", "csi", filepath.Join(names...))
}

const devices = "volumeDevices"

// stagingRecordDir returns the folder of a shared volume's record.
func (p *Plugin) stagingRecordDir(ref volume.Ref) string {
	if ref.Block {
		return p.pluginDir(devices, ref.Name, "data")
	}
	return p.pluginDir(ref.Driver, digest(ref.Handle))
}

// mountRecordDir returns the folder of the record that names a mount's driver.
func (p *Plugin) mountRecordDir(ref volume.Ref) string {
	if ref.Block {
		return p.stagingRecordDir(ref)
	}
	return p.Root.Mount(ref)
}

func (p *Plugin) stagingPath(ref volume.Ref) string {
	if ref.Block {
		return p.pluginDir(devices, "staging", ref.Name)
	}
	return filepath.Join(p.stagingRecordDir(ref), "globalmount")
}

func (p *Plugin) targetPath(ref volume.Ref) string {
	if ref.Block {
		return p.pluginDir(devices, "publish", ref.Name, string(ref.Pod))
	}
	return filepath.Join(p.Root.Mount(ref), "mount")
}

// mapPath returns where a pod's raw block device is bind-mounted; see [blockdev.Map].
func (p *Plugin) mapPath(ref volume.Ref) string {
	return p.pluginDir(devices, ref.Name, "dev", string(ref.Pod))
}

// Reconstruct implements [volume.Plugin].
func (p *Plugin) Reconstruct(ref volume.Ref, table mounts.Table) volume.Reconstructed {
	r, err := loadRecord(p.mountRecordDir(ref))
	ok := err == nil
	if !ok {
		r, ok = p.recordFromStaging(ref, table)
	}
	if ok {
		ref.Driver = r.Driver
		ref.Handle = r.Handle
		ref.Shared = r.Mode != storagev1.VolumeLifecycleEphemeral
	}
	target := table.At(p.targetPath(ref))
	readOnly := target != nil && slices.Contains(strings.Split(target.Options, ","), "ro")
	intact := target != nil && (!ref.Block || table.At(p.mapPath(ref)) != nil)
	return volume.Reconstructed{Ref: ref, Intact: intact, ReadOnly: readOnly, MountContext: r.MountContext}
}

// recordFromStaging identifies a mount that has lost its record. It succeeds if exactly
// one staged volume shows the same file system.
func (p *Plugin) recordFromStaging(ref volume.Ref, table mounts.Table) (record, bool) {
	target := table.At(p.targetPath(ref))
	if target == nil || ref.Block {
		return record{}, false
	}
	staged, _ := p.Staged()
	var matches []record
	for _, v := range staged {
		if m := table.At(p.stagingPath(v.Ref)); m != nil && m.Major == target.Major && m.Minor == target.Minor && m.Root == target.Root {
			matches = append(matches, record{Driver: v.Ref.Driver, Handle: v.Ref.Handle, MountContext: v.MountContext})
		}
	}
	if len(matches) != 1 {
		return record{}, false
	}
	return matches[0], true
}

// Staged implements [volume.Stager].
func (p *Plugin) Staged() ([]volume.Reconstructed, error) {
	folders, err := volume.List(p.pluginDir())
	if err != nil {
		return nil, err
	}
	var found []volume.Reconstructed
	for _, folder := range folders {
		names, err := volume.List(p.pluginDir(folder))
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			ref := volume.Ref{Kind: volume.CSI, Shared: true}
			dir := p.pluginDir(folder, name)
			if folder == devices {
				ref.Block = true
				ref.Name = name
				dir = p.stagingRecordDir(ref)
			}
			r, err := loadRecord(dir)
			if fdlimit.Reached(err) {
				return nil, err
			}
			ref.Driver = r.Driver
			ref.Handle = r.Handle
			if err == nil && p.stagingRecordDir(ref) == dir {
				found = append(found, volume.Reconstructed{Ref: ref, MountContext: r.MountContext})
			}
		}
	}
	return found, nil
}
