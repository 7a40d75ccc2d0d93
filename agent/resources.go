package agent

import (
	"context"
	"path/filepath"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/fields"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"deckhand/agent/internal/cluster/kube"
	"deckhand/agent/internal/config"
	"deckhand/agent/internal/kubeletstate"
	"deckhand/cm"
)

// newResources returns the container manager.
func (b *base) newResources() (*cm.Manager, error) {
	cfg := b.cfg
	cpuState := kubeletstate.CPUState{RootDir: cfg.RootDir, Format: cfg.Release.StateFormat}
	deviceState := kubeletstate.DeviceState{Dir: devicePluginDir(cfg)}
	options := cm.Options{
		Config: &cfg.KubeletConfiguration, Gate: cfg.Gate, NodeName: cfg.NodeName, IgnoreEviction: cfg.AllocatableIgnoreEviction,
		RootDir: cfg.RootDir, DevicePluginDir: devicePluginDir(cfg), SharesMachine: cfg.Standalone(),
		// An older API server would drop these fields, which are on early here.
		ReportAllPods: cfg.Release.Gates()["InPlacePodLevelResourcesVerticalScaling"].Default,
		Runtime:       b.runtime, Events: b.cluster.events, CPUs: cpuState, Devices: deviceState,
		OnChange: b.nodeChanged, OnPodChange: b.resyncPod, OnCgroupChange: b.metrics.ObserveCgroupOperation,
		OnClaims: b.metrics.ObserveClaims, OnDriverCall: b.metrics.ObserveDriverCall, OnPodResourcesCall: b.metrics.ObservePodResourcesCall,
	}
	if client := b.cluster.client; client != nil {
		options.Claims = claimAPI{client, cfg.NodeName}
		options.FreshMachine = !kubeletstate.HasRun(cfg.RootDir) && !deviceState.Exists()
	}
	return cm.New(options)
}

// devicePluginDir returns the path that is compiled into device plugins, whatever
// the root folder. An agent with no cluster may share its machine with a kubelet,
// so it keeps to its own root folder.
func devicePluginDir(cfg *config.Config) string {
	if cfg.Standalone() {
		return filepath.Join(cfg.RootDir, "device-plugins")
	}
	return deviceplugin.DevicePluginPath
}

// claimAPI is the API server as dynamic resource allocation sees it.
type claimAPI struct {
	client *kube.Client
	node   string
}

func (a claimAPI) Claim(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error) {
	return a.client.ResourceClaims(namespace).Get(ctx, name)
}

func (a claimAPI) SliceDrivers(ctx context.Context) ([]string, error) {
	slices, err := a.client.ResourceSlices().List(ctx, fields.Set{resourcev1.ResourceSliceSelectorNodeName: a.node}.String())
	drivers := make([]string, len(slices))
	for i, slice := range slices {
		drivers[i] = slice.Spec.Driver
	}
	return drivers, err
}

func (a claimAPI) DeleteSlices(ctx context.Context, driver string) error {
	return a.client.ResourceSlices().DeleteCollection(ctx, fields.SelectorFromSet(fields.Set{
		resourcev1.ResourceSliceSelectorNodeName: a.node, resourcev1.ResourceSliceSelectorDriver: driver}).String())
}
