package volumemanager

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/internal/sleep"
	"deckhand/volumemanager/internal/csi"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// scriptedDriver serves one volume, and fails the test if two calls overlap.
type scriptedDriver struct {
	csipb.NodeClient
	t *testing.T

	mu       sync.Mutex
	replies  map[string]reply // by method; others succeed at once
	counts   map[string]int
	inFlight string
	readOnly bool // of the last publish
	// published, if set, is the readonly field of an earlier publish. A call with the other value is refused.
	published *bool
}

type reply struct {
	after time.Duration
	code  codes.Code
}

func (w *world) script(t *testing.T, replies map[string]reply) *scriptedDriver {
	d := &scriptedDriver{t: t, replies: replies, counts: map[string]int{}}
	w.driver = d
	return d
}

func (d *scriptedDriver) call(ctx context.Context, method string) error {
	d.mu.Lock()
	if d.inFlight != "" {
		d.t.Errorf("%s overlaps %s", method, d.inFlight)
	}
	d.counts[method]++
	d.inFlight = method
	r := d.replies[method]
	d.mu.Unlock()
	sleep.For(ctx, r.after)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.inFlight = ""
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	return status.Error(r.code, strings.Repeat("no ", 1<<16))
}

func (d *scriptedDriver) set(method string, r reply) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.replies[method] = r
}

func (d *scriptedDriver) count(method string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.counts[method]
}

func (*scriptedDriver) NodeGetCapabilities(context.Context, *csipb.NodeGetCapabilitiesRequest, ...grpc.CallOption) (*csipb.NodeGetCapabilitiesResponse, error) {
	return capabilities(csipb.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, csipb.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csipb.NodeServiceCapability_RPC_GET_VOLUME_STATS), nil
}

func (d *scriptedDriver) NodeStageVolume(ctx context.Context, _ *csipb.NodeStageVolumeRequest, _ ...grpc.CallOption) (*csipb.NodeStageVolumeResponse, error) {
	return nil, d.call(ctx, "stage")
}

func (d *scriptedDriver) NodeUnstageVolume(ctx context.Context, _ *csipb.NodeUnstageVolumeRequest, _ ...grpc.CallOption) (*csipb.NodeUnstageVolumeResponse, error) {
	return nil, d.call(ctx, "unstage")
}

func (d *scriptedDriver) NodePublishVolume(ctx context.Context, r *csipb.NodePublishVolumeRequest, _ ...grpc.CallOption) (*csipb.NodePublishVolumeResponse, error) {
	d.readOnly = r.Readonly
	if d.published != nil && *d.published != r.Readonly {
		return nil, status.Error(codes.AlreadyExists, "published with other arguments")
	}
	return nil, d.call(ctx, "publish")
}

func (d *scriptedDriver) NodeUnpublishVolume(ctx context.Context, _ *csipb.NodeUnpublishVolumeRequest, _ ...grpc.CallOption) (*csipb.NodeUnpublishVolumeResponse, error) {
	return nil, d.call(ctx, "unpublish")
}

func (d *scriptedDriver) NodeExpandVolume(ctx context.Context, _ *csipb.NodeExpandVolumeRequest, _ ...grpc.CallOption) (*csipb.NodeExpandVolumeResponse, error) {
	return nil, d.call(ctx, "expand")
}

func (d *scriptedDriver) NodeGetVolumeStats(ctx context.Context, _ *csipb.NodeGetVolumeStatsRequest, _ ...grpc.CallOption) (*csipb.NodeGetVolumeStatsResponse, error) {
	return &csipb.NodeGetVolumeStatsResponse{}, d.call(ctx, "stats")
}

// attach makes the claim "v", whose volume the cluster has attached, and returns its VolumeAttachment's name.
func (w *world) attach(m *Manager) string {
	w.bind("v", attachedDriver, v1.ReadWriteOnce)
	name := fmt.Sprintf("csi-%x", sha256.Sum256([]byte("v"+attachedDriver+"node")))
	w.attachments.set(name, &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{Attached: true}})
	m.ObserveNode(&v1.Node{Status: v1.NodeStatus{VolumesInUse: []v1.UniqueVolumeName{uniqueName("v")},
		VolumesAttached: []v1.AttachedVolume{{Name: uniqueName("v")}}}})
	go func() {
		for {
			select {
			case <-w.inUse.C():
				m.MarkVolumesReportedInUse(m.VolumesInUse())
			case <-w.t.Context().Done():
				return
			}
		}
	}()
	return name
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

func TestNoPodGetsAVolumeWhoseAttachmentIsBeingDeleted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		d := w.script(t, nil)
		m, _ := w.start()
		name := w.attach(m)
		sound, _ := w.attachments.Get(t.Context(), name)
		doomed := sound.DeepCopy()
		doomed.DeletionTimestamp = &metav1.Time{}
		for calls, uid := range []string{"first", "second"} { // The second finds it staged.
			pod := podWith(uid, claimVolume("v"))
			w.attachments.set(name, doomed)
			wantError(t, m.WaitMounted(within(t, time.Minute), pod, nil), "is being deleted")
			if d.count("stage") != calls || d.count("publish") != calls {
				t.Errorf("%s pod: %d stages and %d publishes", uid, d.count("stage"), d.count("publish"))
			}
			w.attachments.set(name, sound)
			must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
		}
	})
}

func TestAVolumeStaysInUseWhileUnstagingAnswersNotFound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		d := w.script(t, map[string]reply{"unstage": {code: codes.NotFound}})
		m, _ := w.start()
		w.attach(m)
		must(t, m.WaitMounted(t.Context(), podWith("p", claimVolume("v")), nil))
		if !m.Mounted([]types.UID{"p"}) || m.Mounted([]types.UID{"other"}) {
			t.Error("Mounted does not tell the pod with a volume from one without")
		}
		must(t, m.Release(t.Context(), "p", nil))
		time.Sleep(time.Hour)
		if len(m.VolumesInUse()) != 1 || !m.Mounted(nil) {
			t.Errorf("it may be detached: %+v", m.Volumes())
		}
		if cause := m.Volumes()[0].Cause; !strings.Contains(cause, "NotFound") || len(cause) > 4096 {
			t.Errorf("the cause has %d bytes: %.100s", len(cause), cause)
		}
		d.set("unstage", reply{})
		time.Sleep(time.Minute)
		if len(m.VolumesInUse()) != 0 || m.Mounted(nil) {
			t.Errorf("it is still in use: %+v", m.Volumes())
		}
	})
}

func TestAVolumeThatFailsToUnstageCountsAsMountedOnlyForItsLastPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		w.script(t, map[string]reply{"unstage": {after: 10 * time.Second, code: codes.Internal}})
		m, _ := w.start()
		w.attach(m)
		must(t, m.WaitMounted(t.Context(), podWith("p", claimVolume("v")), nil))
		must(t, m.Release(t.Context(), "p", nil))
		if !m.Mounted([]types.UID{"other"}) {
			t.Error("the first attempt to unstage is not waited for")
		}
		time.Sleep(time.Minute)
		if own, other := m.Mounted([]types.UID{"p"}), m.Mounted([]types.UID{"other"}); !own || other {
			t.Errorf("mounted for its last pod: %t, for another: %t", own, other)
		}
	})
}

func TestARawDeviceStaysPublishedWhileTheDriverAnswersNotFound(t *testing.T) {
	w := newWorld(t)
	d := w.script(t, map[string]reply{"unpublish": {code: codes.NotFound}})
	p := &csi.Plugin{Root: volume.Root(w.root), Connect: func(string) (csipb.NodeClient, func(), error) { return d, func() {}, nil }}
	ref := volume.Ref{Pod: "p", Kind: volume.CSI, Name: "v", Shared: true, Driver: driverName, Handle: "v"}
	must(t, p.Unpublish(t.Context(), ref))
	ref.Block = true
	wantError(t, p.Unpublish(t.Context(), ref), "NotFound")
}

func TestSlowFailingUnpublishesStarveNoOtherPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		w.script(t, map[string]reply{"unpublish": {time.Minute, codes.Internal}})
		w.bind("v", driverName, v1.ReadWriteMany)
		m, _ := w.start()
		for _, uid := range []string{"a", "b"} {
			must(t, m.WaitMounted(t.Context(), podWith(uid, claimVolume("v")), nil))
		}
		for _, uid := range []types.UID{"a", "b"} {
			var told string
			wantError(t, m.Release(within(t, 5*time.Minute), uid, func(cause string) { told = cause }), "Internal")
			wantError(t, errors.New(told), "Internal") // This is what deckhand why shows meanwhile.
		}
		must(t, m.WaitMounted(within(t, 61*time.Second), podWith("new", claimVolume("v")), nil))
	})
}

func TestAnExpansionRefusedInUseWaitsForTheNextStaging(t *testing.T) {
	for _, finishedElsewhere := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t)
			d := w.script(t, map[string]reply{"expand": {code: codes.FailedPrecondition}})
			claim, pv := w.bind("v", driverName, v1.ReadWriteMany)
			m, _ := w.start()
			must(t, m.WaitMounted(t.Context(), podWith("p", claimVolume("v")), nil))
			claim = claim.DeepCopy()
			pv = pv.DeepCopy()
			pv.Spec.Capacity = size("2Gi")
			if finishedElsewhere {
				claim.Status.Capacity = size("2Gi")
			}
			w.claims.set("v", claim)
			w.pvs.set("v", pv)
			time.Sleep(time.Hour)
			if d.count("expand") != 1 {
				t.Errorf("%d expansions, want 1", d.count("expand"))
			}
			must(t, m.Release(t.Context(), "p", nil))
			synctest.Wait()
			must(t, m.WaitMounted(within(t, time.Second), podWith("q", claimVolume("v")), nil))
			if !finishedElsewhere && d.count("expand") != 2 {
				t.Errorf("%d expansions after a new staging, want 2", d.count("expand"))
			}
		})
	}
}

func TestStatsCallsNeverOverlapOperations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		d := w.script(t, map[string]reply{"stats": {after: 5 * time.Second}, "publish": {after: 10 * time.Second}})
		w.bind("v", driverName, v1.ReadWriteMany)
		m, _ := w.start()
		for _, uid := range []string{"a", "b"} {
			must(t, m.WaitMounted(t.Context(), podWith(uid, claimVolume("v")), nil))
		}
		m.SetPod(podWith("c", claimVolume("v")))
		synctest.Wait()
		m.Stats(t.Context(), time.Hour)
		time.Sleep(time.Minute)
		if got := m.Stats(within(t, 0), time.Hour); len(got["a"]) != 1 || len(got["b"]) != 1 {
			t.Errorf("stats %+v", got)
		}
		time.Sleep(time.Minute)

		d.set("stats", reply{after: time.Hour})
		began := time.Now()
		m.Stats(t.Context(), 0)
		must(t, m.Release(t.Context(), "a", nil))
		if waited := time.Since(began); waited != statsCallTimeout {
			t.Errorf("a hung call held up an unmount for %v", waited)
		}
	})
}

func TestOnlyThePodMakesAPublishReadOnly(t *testing.T) {
	const ebs = "ebs.csi.aws.com"
	readOnly := claimVolume("v")
	readOnly.PersistentVolumeClaim.ReadOnly = true
	inTree := v1.Volume{Name: "v", VolumeSource: v1.VolumeSource{AWSElasticBlockStore: &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1", ReadOnly: true}}}
	for i, source := range []v1.Volume{claimVolume("v"), readOnly, inTree} {
		w := newWorld(t)
		d := w.script(t, nil)
		w.drivers.set(ebs, w.drivers.objects[driverName])
		_, pv := w.bind("v", driverName, v1.ReadWriteOnce)
		pv.Spec.CSI.ReadOnly = true
		m, _ := w.start()
		must(t, m.WaitMounted(t.Context(), podWith("p", source), nil))
		if d.readOnly != (i > 0) {
			t.Errorf("volume %d is published with readonly=%v", i, d.readOnly)
		}
	}
}

func TestARunningPodKeepsHowAReadOnlyPersistentVolumeWasPublished(t *testing.T) {
	for _, tc := range []struct {
		name, options          string
		published              *bool
		wantField, wantMounted bool // read-only
	}{
		{"a driver that compares nothing", "ro,relatime", nil, true, true},
		{"published read-only", "ro,relatime", new(true), true, true},
		{"published read-only, which the mount does not show", "rw", new(true), true, false},
		{"published writable, from a read-only disk", "ro", new(false), false, true},
		{"published writable", "rw", new(false), false, false},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t)
				d := w.script(t, nil)
				d.published = tc.published
				_, pv := w.bind("v", driverName, v1.ReadWriteOnce)
				pv.Spec.CSI.ReadOnly = true
				m, _ := w.start()
				ref := volume.Ref{Pod: "p", Kind: volume.CSI, Name: pv.Name}
				found := m.plugins[volume.CSI].Reconstruct(ref, mounts.Table{m.root.Mount(ref) + "/mount": {Options: tc.options}})
				must(t, os.MkdirAll(m.root.Mount(ref), 0o700))
				m.mu.Lock()
				m.addReconstructedLocked([]volume.Reconstructed{found})
				m.mu.Unlock()

				must(t, m.WaitMounted(within(t, time.Minute), podWith("p", claimVolume("v")), nil))
				time.Sleep(time.Minute)
				synctest.Wait()
				_, location, err := m.usableMount("p", "v")
				must(t, err)
				if got := m.Volumes()[0]; got.Actual != Mounted || d.readOnly != tc.wantField || location.ReadOnly != tc.wantMounted {
					t.Errorf("readonly=%t, containers get %+v, and the volume is %+v", d.readOnly, location, got)
				}
			})
		})
	}
}

func TestARunningPodKeepsARawDeviceThatTheDriverHasPublishedReadOnly(t *testing.T) {
	for _, readOnly := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t)
			w.script(t, nil).published = &readOnly
			claim, pv := w.bind("v", driverName, v1.ReadWriteOnce)
			claim.Spec.VolumeMode, pv.Spec.VolumeMode = new(v1.PersistentVolumeBlock), new(v1.PersistentVolumeBlock)
			pv.Spec.CSI.ReadOnly = true
			m, _ := w.start()
			link := m.root.Mount(volume.Ref{Pod: "p", Kind: volume.CSI, Name: pv.Name, Block: true})
			must(t, os.MkdirAll(filepath.Dir(link), 0o700))
			must(t, os.Symlink(m.root.Join("plugins/kubernetes.io/csi/volumeDevices/publish", pv.Name, "p"), link))
			pod := podWith("p", claimVolume("v"))
			pod.Spec.Containers[0].VolumeMounts = nil
			pod.Spec.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "v", DevicePath: "/dev/v"}}

			// This driver makes no device, so the mapping that follows its answer fails.
			wantError(t, m.WaitMounted(within(t, time.Minute), pod, nil), "no such file")
			m.mu.Lock()
			defer m.mu.Unlock()
			if got := m.plugins[volume.CSI].Locate(m.desired.pods["p"].volumes["v"].mount.pluginSpec()); got.ReadOnly != readOnly {
				t.Errorf("published with readonly=%t, containers get %+v", readOnly, got)
			}
		})
	}
}

func TestAnInTreeVolumesAffinityIsCheckedInCSIForm(t *testing.T) {
	for zone, fits := range map[string]bool{"a": true, "b": false} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t)
			w.script(t, nil)
			w.drivers.set("ebs.csi.aws.com", w.drivers.objects[driverName])
			_, pv := w.bind("v", "", v1.ReadWriteOnce)
			pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{AWSElasticBlockStore: &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1"}}
			pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
				MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelFailureDomainBetaZone, Operator: v1.NodeSelectorOpIn, Values: []string{"a"}}}}}}}
			m, _ := w.start()
			m.ObserveNode(&v1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"topology.ebs.csi.aws.com/zone": zone}}})
			if err := m.WaitMounted(within(t, time.Minute), podWith("p", claimVolume("v")), nil); fits {
				must(t, err)
			} else {
				wantError(t, err, "node affinity")
			}
		})
	}
}

func TestAMissingDriverIsNamed(t *testing.T) {
	inline := v1.Volume{Name: "v", VolumeSource: v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: "absent.test"}}}
	for _, source := range []v1.Volume{claimVolume("v"), claimVolume("zonal"), inline} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t)
			w.bind("v", "absent.test", v1.ReadWriteOnce) // With no CSIDriver object, it waits to be attached.
			_, pv := w.bind("zonal", "absent.test", v1.ReadWriteOnce)
			pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{}}
			m, _ := w.start()
			m.ObserveNode(&v1.Node{})
			wantError(t, m.WaitMounted(within(t, time.Minute), podWith("p", source), nil), `CSI driver "absent.test" is not registered`)
		})
	}
}

func TestAnAttachmentThatFailsForLackOfRoomEndsTheWait(t *testing.T) {
	for name, tc := range map[string]struct {
		gate   bool
		period *int64
		code   codes.Code
		ends   bool
	}{
		"no room":                     {true, new(int64(60)), codes.ResourceExhausted, true},
		"another error":               {true, new(int64(60)), codes.Internal, false},
		"the driver has not opted in": {true, nil, codes.ResourceExhausted, false},
		"the gate is off":             {false, new(int64(60)), codes.ResourceExhausted, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t)
			w.refreshLimits = tc.gate
			w.script(t, nil)
			m, _ := w.start()
			attachment := w.attach(m)
			m.ObserveNode(&v1.Node{})
			w.drivers.set(attachedDriver, &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{NodeAllocatableUpdatePeriodSeconds: tc.period}})
			w.attachments.set(attachment, &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{
				AttachError: &storagev1.VolumeError{ErrorCode: new(int32(tc.code))},
			}})
			began := time.Now()
			err := m.WaitMounted(within(t, 5*time.Minute), podWith("p", claimVolume("v")), nil)
			if _, ends := errors.AsType[*AttachLimitError](err); ends != tc.ends || time.Since(began) < 2*time.Minute {
				t.Errorf("%s: after %s: %v", name, time.Since(began), err)
			}
		})
	}
}
