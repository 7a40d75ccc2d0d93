package volumemanager

import (
	"fmt"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// gitRepo is the only unsupported kind of volume that is a plain folder, not a mount.
const gitRepo volume.Kind = "kubernetes.io~git-repo"

// reconstruct rebuilds the actual state from disk. All that it finds is uncertain.
func (m *Manager) reconstruct() error {
	table, err := mounts.Read()
	if err != nil {
		return fmt.Errorf("read the mount table: %w", err)
	}
	uids, err := volume.List(m.root.Pod(""))
	if err != nil {
		return err
	}
	for _, uid := range uids {
		found, err := m.scanPodDir(types.UID(uid), table)
		if err != nil {
			return err
		}
		m.mu.Lock()
		m.addReconstructedLocked(found)
		m.mu.Unlock()
	}
	for _, stager := range m.stagers {
		staged, err := stager.Staged()
		if err != nil {
			return err
		}
		m.mu.Lock()
		for _, found := range staged {
			v := m.actual.ensureVolume(found.Ref)
			m.markStagedUncertainLocked(v)
			m.restoreMountContextLocked(v, found.MountContext)
		}
		m.mu.Unlock()
	}
	return nil
}

// reconstructUnknownPod reconstructs the mounts of a pod that is in neither state,
// so that its folder is never deleted on the assumption that it has none.
func (m *Manager) reconstructUnknownPod(uid types.UID) error {
	if name := string(uid); !filepath.IsLocal(name) || name != filepath.Base(name) || name == "." {
		return fmt.Errorf("%q is not a pod's UID", uid)
	}
	m.mu.Lock()
	known := m.desired.pods[uid] != nil
	m.mu.Unlock()
	if known {
		return nil
	}
	table, err := mounts.Read()
	if err != nil {
		return err
	}
	found, err := m.scanPodDir(uid, table)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.desired.pods[uid] == nil {
		m.addReconstructedLocked(found)
	}
	return nil
}

// scanPodDir lists the mounts in a pod's folder. It touches none of them, since they may be dead.
func (m *Manager) scanPodDir(uid types.UID, table mounts.Table) ([]volume.Reconstructed, error) {
	var all []volume.Reconstructed
	// The agent and the kubelet both create a container only after its pod's volumes are
	// set up. Without one, a mount may be half finished.
	started := volume.Exists(m.root.Pod(uid, "containers"))
	for folder, block := range map[string]bool{"volumes": false, "volumeDevices": true} {
		kinds, err := volume.List(m.root.Pod(uid, folder))
		if err != nil {
			return nil, err
		}
		for _, kind := range kinds {
			names, err := volume.List(m.root.Pod(uid, folder, kind))
			if err != nil {
				return nil, err
			}
			for _, name := range names {
				found := volume.Reconstructed{Ref: volume.Ref{Pod: uid, Kind: volume.Kind(kind), Name: name, Block: block}}
				if plugin, ok := m.plugins[found.Ref.Kind]; ok {
					found = plugin.Reconstruct(found.Ref, table)
				} else if !block {
					found.Intact = found.Ref.Kind == gitRepo || table.At(m.root.Mount(found.Ref)) != nil
				}
				found.Intact = found.Intact && started && !volume.Exists(m.fsGroupMarker(found.Ref))
				all = append(all, found)
			}
		}
	}
	// A hostPath volume has no folder of its own, so it shows only by its subPaths.
	names, err := volume.List(m.root.SubPaths(volume.Ref{Pod: uid}))
	for _, name := range names {
		if !slices.ContainsFunc(all, func(f volume.Reconstructed) bool { return f.Ref.Name == name }) {
			all = append(all, volume.Reconstructed{Ref: volume.Ref{Pod: uid, Kind: volume.HostPath, Name: name}})
		}
	}
	return all, err
}

// addReconstructedLocked adds the mounts that the actual state lacks, as uncertain.
func (m *Manager) addReconstructedLocked(found []volume.Reconstructed) {
	for _, f := range found {
		p := m.desired.ensurePod(f.Ref.Pod)
		if m.actual.mountAt(p, f.Ref) == nil {
			mt := m.addReconstructedMountLocked(p, f.Ref, Uncertain, f.Intact)
			mt.foundReadOnly = f.ReadOnly
			m.restoreMountContextLocked(mt.volume, f.MountContext)
		}
	}
}

// addReconstructedMountLocked adds a mount that was found on disk. If its volume is
// a shared one, then that may be staged too.
func (m *Manager) addReconstructedMountLocked(p *desiredPod, ref volume.Ref, state State, usable bool) *mount {
	mt := m.actual.addMount(p, ref, state)
	mt.usable = usable
	if state != Unmounted && ref.Shared && mt.volume.staging == Unmounted {
		m.markStagedUncertainLocked(mt.volume)
	}
	return mt
}

// markStagedUncertainLocked records that a shared volume was found on disk. Its
// vol_data.json does not say whether it is attached, so a CSI volume counts as
// in use unless a Node shows that it is not attached.
func (m *Manager) markStagedUncertainLocked(v *nodeVolume) {
	v.staging = Uncertain
	v.reconstructed = true
	node := m.actual.node
	isVolume := func(a v1.AttachedVolume) bool { return a.Name == v.ref.UniqueName() }
	if v.ref.Kind == volume.CSI && (node == nil || slices.ContainsFunc(node.Status.VolumesAttached, isVolume)) {
		m.setAttachableLocked(v, true)
	}
}

// unsupportedMountLocked returns a pod's named mount if a kubelet left it mounted
// and its kind has no plugin here, or else nil. The pod may go on using such a
// mount, but nothing can set it up again.
func (m *Manager) unsupportedMountLocked(p *desiredPod, name string) *mount {
	for _, mt := range m.actual.mountsOf(p) {
		if _, supported := m.plugins[mt.ref.Kind]; !supported && mt.ref.Name == name && mt.usable {
			return mt
		}
	}
	return nil
}
