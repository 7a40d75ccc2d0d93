package local

import (
	"context"
	"fmt"
	"os"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/klog/v2"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"

	"deckhand/volumemanager/internal/expansion"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/usage"
	"deckhand/volumemanager/internal/volume"
)

// expand grows a volume that is due. If it cannot, the pod runs with the size that it has,
// the claim shows the failure, and the next refresh tries again.
func (p Plugin) expand(ctx context.Context, spec *volume.Spec) {
	if !p.Expander.Due(spec) {
		return
	}
	err := p.Expander.Expand(ctx, spec, func(_ context.Context, size resource.Quantity) (expansion.Outcome, error) {
		return expansion.Failed, p.fillDisk(spec, size)
	})
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Cannot expand a local volume yet", "volume", spec.Ref.Name, "cause", err)
	}
}

// fillDisk makes a disk's file system fill the disk, and fails unless that gives the volume its size. A folder needs nothing.
func (p Plugin) fillDisk(spec *volume.Spec, size resource.Quantity) error {
	// Names under /dev/disk move, so the pod's link or the mount table says which disk it is.
	if spec.Ref.Block {
		device, err := os.Readlink(p.Root.Mount(spec.Ref))
		if err != nil {
			return err
		}
		return requireSize(device, size)
	}
	mounted := p.globalMountPath(spec.Ref.Name)
	device, _, err := mountutils.GetDeviceNameFromMount(mounts.Command(), mounted)
	if err != nil {
		return err
	}
	if device == "" {
		if disk, err := isDisk(spec); err != nil || !disk {
			return err
		}
		return errNotMounted(spec, mounted)
	}
	if _, err := mountutils.NewResizeFs(exec.New()).Resize(device, mounted); err != nil {
		return err
	}
	// A btrfs may span more disks than this one.
	if grown, err := usage.FileSystem(mounted); err != nil || reaches(grown, size) {
		return err
	}
	return requireSize(device, size)
}

func requireSize(device string, size resource.Quantity) error {
	disk, err := usage.Device(device)
	if err == nil && !reaches(disk, size) {
		return fmt.Errorf("disk %s has %d bytes, but the PersistentVolume's capacity is %s; enlarge the disk", device, *disk.CapacityBytes, &size)
	}
	return err
}

// reaches lets a size be a tenth too high, since people write Ti for a disk's TB.
func reaches(u *volume.Usage, size resource.Quantity) bool {
	return float64(*u.CapacityBytes) >= 0.9*size.AsApproximateFloat64()
}
