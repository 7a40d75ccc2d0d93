package volumemanager

import (
	"errors"
	"fmt"
	"slices"

	"github.com/opencontainers/selinux/go-selinux"
	"github.com/opencontainers/selinux/go-selinux/label"
	v1 "k8s.io/api/core/v1"

	"deckhand/volumemanager/internal/csi"
	"deckhand/volumemanager/internal/volume"
)

// A CSI volume can get its SELinux label from the mount option context=, which spares
// the runtime from relabelling each file. All mounts of a file system share that label.
// So it belongs to the volume, and is fixed from its staging to its unstaging.

// SELinuxMounts says which CSI volumes are mounted with their pod's SELinux label.
type SELinuxMounts int

// The volumes that get context=, if their driver supports it.
const (
	LabelNoMounts SELinuxMounts = iota
	LabelReadWriteOncePodMounts
	LabelAllMounts
)

// A LabelOutcome is what came of a pod's need for an SELinux label on a volume.
type LabelOutcome int

// The outcomes that are counted.
const (
	// LabelAdmitted means that the volume is mounted with the pod's label.
	LabelAdmitted LabelOutcome = iota
	// LabelConflict means that the pod waits for one with another label.
	LabelConflict
	// LabelFutureConflict means that it would wait under [LabelAllMounts].
	LabelFutureConflict
	// LabelMixedInPod means that the pod's containers have different labels, so the runtime relabels the files.
	LabelMixedInPod
)

// hostFileType returns the SELinux type of containers' files, or "" on a host without SELinux.
func hostFileType() string {
	_, file, _ := label.InitLabels(nil) // Only an option can be an error.
	selinux.ReleaseLabel(file)
	parts, _ := selinux.NewContext(file) // A policy without such a label leaves it empty.
	return parts["type"]
}

// setLabelsLocked works out, from a mount's spec, the SELinux label that it asks for.
func (m *Manager) setLabelsLocked(mt *mount) {
	if m.seLinuxFileType == "" || mt.ref.Kind != volume.CSI {
		return
	}
	mt.podLabel, mt.mixedLabels = csi.PodLabel(mt.spec, m.seLinuxFileType)
	mt.wantedContext = ""
	scope := m.options.SELinuxMounts
	if scope == LabelAllMounts || scope == LabelReadWriteOncePodMounts && isReadWriteOncePod(mt.spec) {
		mt.wantedContext = mt.podLabel
	}
}

// restoreMountContextLocked gives a volume that was found on disk the context= that it was mounted with.
func (m *Manager) restoreMountContextLocked(v *nodeVolume, recorded string) {
	// The host may have been rebooted without SELinux since, and would refuse the option.
	if m.seLinuxFileType != "" && v.mountContext == "" {
		v.mountContext = recorded
	}
}

// pluginSpec returns a mount's spec with its volume's context=.
func (mt *mount) pluginSpec() *volume.Spec {
	spec := *mt.spec
	spec.MountContext = mt.volume.mountContext
	// A running pod keeps a mount that its PersistentVolume's csi.readOnly once made read-only.
	if mt.foundReadOnly && !spec.ReadOnly && spec.PV != nil && spec.PV.Spec.CSI != nil && spec.PV.Spec.CSI.ReadOnly {
		spec.ReadOnly = true
		spec.KeptReadOnly = true
	}
	return &spec
}

// labelConflicts reports whether a desired mount cannot use its volume as that is staged.
func (mt *mount) labelConflicts() bool {
	v := mt.volume
	if v.staging == Unmounted || mt.mayBeMounted() || mt.wantedContext == v.mountContext {
		return false
	}
	// The volume may have been staged under other feature gates. What serves one pod
	// serves another with the same label, and making that wait would stall a rolling update.
	return mt.podLabel == "" || !slices.ContainsFunc(v.mounts, func(other *mount) bool {
		return other.desired() && other.mayBeMounted() && other.podLabel == mt.podLabel
	})
}

// needsOtherLabel reports whether no pod has a volume, and all that want it need it staged anew.
func (v *nodeVolume) needsOtherLabel() bool {
	return len(v.mounts) > 0 && !slices.ContainsFunc(v.mounts, func(mt *mount) bool { return !mt.labelConflicts() })
}

// labelConflictReason explains a conflict of labels. The pod's owner reads it, so it
// does not name a pod of another namespace.
func labelConflictReason(mt *mount) string {
	v := mt.volume
	if v.needsOtherLabel() {
		const reason = "unstaging it, to mount it with another SELinux label"
		if v.retry.err != nil {
			return fmt.Sprintf("%s: %v", reason, v.retry.err)
		}
		return reason
	}
	holder := "another pod"
	for _, other := range v.mounts {
		if pod := other.pod.object; other.mayBeMounted() && pod != nil && pod.Namespace == mt.spec.Pod.Namespace {
			holder = fmt.Sprintf("pod %q", pod.Name)
			break
		}
	}
	return fmt.Sprintf("conflicting SELinux labels of volume %q: %s has it mounted with another label or policy; "+
		"end that pod, or give both the same seLinuxOptions and seLinuxChangePolicy", mt.ref.Name, holder)
}

// reportLabelConflictLocked sends an event when a mount begins to wait for another pod's label.
// [Manager.WaitMounted] repeats it.
func (m *Manager) reportLabelConflictLocked(mt *mount) {
	waits := mt.labelConflicts() && !mt.volume.needsOtherLabel()
	if waits && !mt.conflictReported {
		m.reportMountFailureLocked(mt, "SetUp", errors.New(labelConflictReason(mt)))
	}
	mt.conflictReported = waits
}

// countLabelLocked tells [Options.OnLabel] of a pod that has newly asked for a volume.
func (m *Manager) countLabelLocked(mt *mount) {
	if m.options.OnLabel == nil || mt.spec.PV == nil || mt.spec.PV.Spec.CSI == nil {
		return
	}
	var outcome LabelOutcome
	switch {
	case mt.conflictReported:
		outcome = LabelConflict
	case mt.mixedLabels:
		outcome = LabelMixedInPod
	case mt.wantedContext != "":
		outcome = LabelAdmitted
	case slices.ContainsFunc(mt.volume.mounts, func(other *mount) bool { return other.desired() && other.podLabel != mt.podLabel }):
		outcome = LabelFutureConflict
	default:
		return
	}
	m.options.OnLabel(outcome, mt.spec.PV)
}

func isReadWriteOncePod(spec *volume.Spec) bool {
	return spec.PV != nil && slices.Contains(spec.PV.Spec.AccessModes, v1.ReadWriteOncePod)
}
