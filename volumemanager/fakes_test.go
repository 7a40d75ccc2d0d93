package volumemanager

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"testing"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/internal/wake"
	"deckhand/volumemanager/internal/csi"
	"deckhand/volumemanager/internal/volume"
)

const driverName = "disks.test"

// table holds one kind of object in a fake API server.
type table[T any] struct {
	Resource[T]
	mu      sync.Mutex
	objects map[string]*T
}

func (t *table[T]) set(name string, object *T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.objects == nil {
		t.objects = map[string]*T{}
	}
	t.objects[name] = object
}

func (t *table[T]) Get(_ context.Context, name string) (*T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.objects[name] == nil {
		return nil, apierrors.NewNotFound(v1.Resource("object"), name)
	}
	return t.objects[name], nil
}

func (t *table[T]) Patch(ctx context.Context, name string, _ types.PatchType, patch []byte, _ ...string) (*T, error) {
	old, _ := t.Get(ctx, name)
	data, _ := json.Marshal(old)
	data, err := jsonpatch.MergePatch(data, patch)
	if err != nil {
		return nil, err
	}
	patched := new(T)
	err = json.Unmarshal(data, patched)
	t.set(name, patched)
	return patched, err
}

// world is everything around a manager, and outlives its restarts.
type world struct {
	t             testing.TB
	root          string
	driver        csipb.NodeClient
	claims        table[v1.PersistentVolumeClaim]
	pvs           table[v1.PersistentVolume]
	drivers       table[storagev1.CSIDriver]
	attachments   table[storagev1.VolumeAttachment]
	configMaps    table[v1.ConfigMap]
	secrets       table[v1.Secret]
	inUse         wake.Signal
	refreshLimits bool

	seLinuxMounts   SELinuxMounts
	seLinuxFileType string
	onLabel         func(LabelOutcome, *v1.PersistentVolume)

	mu          sync.Mutex
	events      []string
	lastMessage string
}

func newWorld(t testing.TB) *world {
	w := &world{t: t, root: t.TempDir()}
	w.drivers.set(driverName, &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{AttachRequired: new(false),
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral}}})
	return w
}

func (w *world) Secret(ctx context.Context, _ types.UID, _, name string) (*v1.Secret, error) {
	return w.secrets.Get(ctx, name)
}

func (w *world) ConfigMap(ctx context.Context, _ types.UID, _, name string) (*v1.ConfigMap, error) {
	return w.configMaps.Get(ctx, name)
}

func (w *world) Token(context.Context, *v1.Pod, string, int64) (authenticationv1.TokenRequestStatus, time.Time, error) {
	return authenticationv1.TokenRequestStatus{Token: time.Now().String()}, time.Now().Add(time.Hour), nil
}

func (w *world) Event(_ runtime.Object, _, reason, message string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.events = append(w.events, reason)
	w.lastMessage = message
}

func (w *world) reasons() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.events)
}

// start runs a manager, as after a restart, until stop is called or the test ends.
func (w *world) start() (m *Manager, stop func()) {
	m = New(Options{RootDir: w.root, NodeName: "node", Objects: w, Events: w, RefreshLimits: w.refreshLimits, SELinuxMounts: w.seLinuxMounts,
		Allocatable:   func() v1.ResourceList { return nil },
		OnInUseChange: w.inUse.Fire,
		OnLabel:       w.onLabel,
		Cluster: &Cluster{Claims: func(string) Resource[v1.PersistentVolumeClaim] { return &w.claims },
			Volumes: &w.pvs, Drivers: &w.drivers, Attachments: &w.attachments}})
	m.seLinuxFileType = w.seLinuxFileType
	if w.driver != nil {
		m.plugins[volume.CSI].(*csi.Plugin).Connect = func(string) (csipb.NodeClient, func(), error) { return w.driver, func() {}, nil }
	}
	if err := m.reconstruct(); err != nil {
		w.t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = m.Run(ctx) })
	stop = func() { cancel(); running.Wait() }
	w.t.Cleanup(stop)
	return m, stop
}

func size(text string) v1.ResourceList {
	return v1.ResourceList{v1.ResourceStorage: resource.MustParse(text)}
}

// bind makes a claim, bound to a CSI volume with the same name and handle.
func (w *world) bind(name, driver string, mode v1.PersistentVolumeAccessMode) (*v1.PersistentVolumeClaim, *v1.PersistentVolume) {
	meta := metav1.ObjectMeta{Name: name, UID: types.UID(name)}
	claim := &v1.PersistentVolumeClaim{ObjectMeta: meta, Spec: v1.PersistentVolumeClaimSpec{VolumeName: name},
		Status: v1.PersistentVolumeClaimStatus{Phase: v1.ClaimBound, Capacity: size("1Gi")}}
	pv := &v1.PersistentVolume{ObjectMeta: meta, Spec: v1.PersistentVolumeSpec{Capacity: size("1Gi"),
		AccessModes: []v1.PersistentVolumeAccessMode{mode}, ClaimRef: &v1.ObjectReference{UID: meta.UID},
		PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: name}}}}
	w.claims.set(name, claim)
	w.pvs.set(name, pv)
	return claim, pv
}

func claimVolume(name string) v1.Volume {
	return v1.Volume{Name: name, VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: name}}}
}

// podWith returns a pod whose container mounts each volume at /NAME.
func podWith(uid string, volumes ...v1.Volume) *v1.Pod {
	c := v1.Container{Name: "c"}
	for _, v := range volumes {
		c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: v.Name, MountPath: "/" + v.Name})
	}
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: uid, UID: types.UID(uid)}, Spec: v1.PodSpec{Volumes: volumes, Containers: []v1.Container{c}}}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}
