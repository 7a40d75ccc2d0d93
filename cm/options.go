package cm

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"deckhand/cm/internal/dra"
)

// Runtime is what the manager needs of the container runtime. Its calls must
// have deadlines of their own.
type Runtime interface {
	RuntimeConfig(context.Context, *cri.RuntimeConfigRequest, ...grpc.CallOption) (*cri.RuntimeConfigResponse, error)
	ListPodSandbox(context.Context, *cri.ListPodSandboxRequest, ...grpc.CallOption) (*cri.ListPodSandboxResponse, error)
	ListContainers(context.Context, *cri.ListContainersRequest, ...grpc.CallOption) (*cri.ListContainersResponse, error)
	ContainerStatus(context.Context, *cri.ContainerStatusRequest, ...grpc.CallOption) (*cri.ContainerStatusResponse, error)
	UpdateContainerResources(context.Context, *cri.UpdateContainerResourcesRequest, ...grpc.CallOption) (*cri.UpdateContainerResourcesResponse, error)
	UpdatePodSandboxResources(context.Context, *cri.UpdatePodSandboxResourcesRequest, ...grpc.CallOption) (*cri.UpdatePodSandboxResourcesResponse, error)
}

// Events records Kubernetes events. It must not block.
type Events interface {
	Event(about runtime.Object, eventType, reason, message string)
}

// A CPUPublisher tells other programs on the node how the CPUs are divided.
type CPUPublisher interface {
	// PublishCPUs gets CPU lists such as "0-3"; exclusive is by pod UID and container name.
	PublishCPUs(policy, shared string, exclusive map[string]map[string]string) error
}

// A DeviceCheckpoint is the file from which CNI plugins and exporters learn
// which container has which devices.
type DeviceCheckpoint interface {
	// PublishDevices replaces the file. It must not modify its arguments.
	PublishDevices(inventory Inventory, pods map[types.UID][]Assignment) error
	// ReadDevices returns the devices that the file lists.
	ReadDevices() (NodeAllocation, error)
}

// ClaimAPI is what dynamic resource allocation needs of the API server.
type ClaimAPI = dra.API

// A PluginHandler takes the plugins of one type from the plugin watcher.
type PluginHandler interface {
	Register(ctx context.Context, name, endpoint, socket string, versions []string) error
	Deregister(name, endpoint, socket string)
}

// Options configure a Manager.
type Options struct {
	Config   *kubeletv1beta1.KubeletConfiguration // defaulted
	Gate     func(name string) bool               // feature gates
	NodeName string
	// IgnoreEviction leaves the hard eviction thresholds in what is allocatable.
	IgnoreEviction bool
	// ReportAllPods puts pod-level resources in the status of pods whose spec has none, too.
	ReportAllPods bool
	// SharesMachine means that another agent may run pods under the same cgroup.
	// Processes are then killed only in the cgroups of pods that this one knows.
	SharesMachine bool
	// FreshMachine means that no node agent has run on this machine before.
	FreshMachine bool

	RootDir         string
	DevicePluginDir string

	Runtime Runtime
	Events  Events
	Claims  ClaimAPI         // nil with no cluster
	CPUs    CPUPublisher     // may be nil
	Devices DeviceCheckpoint // may be nil

	// OnChange is called when Capacity or Allocatable may have changed.
	OnChange func()
	// OnPodChange is called when AllocatedPod, Resizing or UpdateStatus may have
	// something new to say about a pod.
	OnPodChange func(types.UID)
	// OnCgroupChange, if set, hears how long a "create", "update" or "destroy"
	// of a pod's cgroup took. Unlike the others, it runs inside the pod's call.
	OnCgroupChange func(operation string, took time.Duration)
	// OnClaims, if set, hears of each attempt to prepare or to unprepare a pod's claims, and
	// OnDriverCall of each call to a DRA driver, by its full gRPC name. They run inside the pod's call too.
	OnClaims     func(prepare bool, took time.Duration, err error)
	OnDriverCall func(driver, method string, took time.Duration, err error)
	// OnPodResourcesCall, if set, hears of each call to the pod resources API, by its full gRPC name.
	OnPodResourcesCall func(method string, err error)
}
