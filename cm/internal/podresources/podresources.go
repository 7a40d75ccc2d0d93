// Package podresources serves the pod resources API, through which monitoring
// agents and CNI plugins learn which CPUs, memory and devices a container has.
// It is the kubelet's pod-resources/kubelet.sock. Every reply comes from memory,
// so no call waits for a pod.
package podresources

import (
	"context"
	"maps"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	alpha "k8s.io/kubelet/pkg/apis/podresources/v1alpha1"

	"deckhand/cm/internal/device"
	"deckhand/cm/internal/dra"
	"deckhand/cm/internal/ledger"
	"deckhand/cm/internal/memory"
	"deckhand/internal/unixgrpc"
)

// A Pod is an active pod, with its sidecars and app containers.
type Pod struct {
	Namespace, Name string
	Containers      []Container
}

// A Container is what one container holds.
type Container struct {
	ledger.Assignment
	Claims []dra.Use
}

// A Source is the node's resources.
type Source struct {
	// Pods returns the pods that match, oldest first.
	Pods      func(match func(namespace, name string) bool) []Pod
	Inventory func() device.Inventory
	CPUs      []int          // that can be exclusive
	Memory    []memory.Block // that can be assigned
}

// Serve answers on listener until ctx ends. onCall, if set, hears of each call by its full gRPC name.
func Serve(ctx context.Context, listener net.Listener, source Source, onCall func(method string, err error)) error {
	observe := func(ctx context.Context, request any, call *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		reply, err := handle(ctx, request)
		if onCall != nil {
			onCall(call.FullMethod, err)
		}
		return reply, err
	}
	return unixgrpc.Serve(ctx, listener, func(s *grpc.Server) {
		api.RegisterPodResourcesListerServer(s, server{source: source})
		alpha.RegisterPodResourcesListerServer(s, alphaServer{source: source})
	}, grpc.UnaryInterceptor(observe))
}

type server struct {
	api.UnimplementedPodResourcesListerServer
	source Source
}

func (s server) List(context.Context, *api.ListPodResourcesRequest) (*api.ListPodResourcesResponse, error) {
	reply := &api.ListPodResourcesResponse{}
	for _, pod := range s.source.Pods(func(string, string) bool { return true }) {
		reply.PodResources = append(reply.PodResources, fromPod(pod))
	}
	return reply, nil
}

func (s server) Get(_ context.Context, request *api.GetPodResourcesRequest) (*api.GetPodResourcesResponse, error) {
	pods := s.source.Pods(func(namespace, name string) bool { return namespace == request.PodNamespace && name == request.PodName })
	if len(pods) == 0 {
		return nil, status.Errorf(codes.NotFound, "pod %s in namespace %s not found", request.PodName, request.PodNamespace)
	}
	// A pod can share its name with a predecessor that is still stopping.
	return &api.GetPodResourcesResponse{PodResources: fromPod(pods[len(pods)-1])}, nil
}

func (s server) GetAllocatableResources(context.Context, *api.AllocatableResourcesRequest) (*api.AllocatableResourcesResponse, error) {
	reply := &api.AllocatableResourcesResponse{CpuIds: fromCPUs(s.source.CPUs)}
	for _, block := range s.source.Memory {
		reply.Memory = append(reply.Memory, fromBlock(block)...)
	}
	inventory := s.source.Inventory()
	for _, name := range slices.Sorted(maps.Keys(inventory)) {
		for _, d := range inventory[name].Devices {
			if d.Healthy {
				reply.Devices = append(reply.Devices, fromDevice(name, d))
			}
		}
	}
	return reply, nil
}

func fromPod(pod Pod) *api.PodResources {
	out := &api.PodResources{Namespace: pod.Namespace, Name: pod.Name}
	for _, c := range pod.Containers {
		held := &api.ContainerResources{Name: c.Container, CpuIds: fromCPUs(c.CPUs)}
		if c.Memory != nil {
			held.Memory = fromBlock(*c.Memory)
		}
		for _, name := range slices.Sorted(maps.Keys(c.Devices)) {
			if assigned := c.Devices[name]; assigned.Final {
				for _, d := range assigned.Units {
					held.Devices = append(held.Devices, fromDevice(name, d))
				}
			}
		}
		for _, use := range c.Claims {
			held.DynamicResources = append(held.DynamicResources, fromUse(use))
		}
		out.Containers = append(out.Containers, held)
	}
	return out
}

func fromCPUs(ids []int) []int64 {
	out := make([]int64, len(ids))
	for i, id := range ids {
		out[i] = int64(id)
	}
	return out
}

func fromNodes(ids []int) *api.TopologyInfo {
	if len(ids) == 0 {
		return nil
	}
	info := &api.TopologyInfo{}
	for _, id := range ids {
		info.Nodes = append(info.Nodes, &api.NUMANode{ID: int64(id)})
	}
	return info
}

func fromDevice(name v1.ResourceName, d device.Device) *api.ContainerDevices {
	return &api.ContainerDevices{ResourceName: string(name), DeviceIds: []string{d.ID}, Topology: fromNodes(d.Nodes)}
}

func fromBlock(block memory.Block) (out []*api.ContainerMemory) {
	for _, name := range slices.Sorted(maps.Keys(block.Bytes)) {
		if size := block.Bytes[name]; size > 0 {
			out = append(out, &api.ContainerMemory{MemoryType: string(name), Size: uint64(size), Topology: fromNodes(block.Nodes)})
		}
	}
	return out
}

func fromUse(use dra.Use) *api.DynamicResource {
	out := &api.DynamicResource{ClaimNamespace: use.Namespace, ClaimName: use.Name}
	for _, d := range use.Devices {
		held := &api.ClaimResource{DriverName: d.Driver, PoolName: d.Pool, DeviceName: d.Name, ShareId: d.ShareID}
		for _, name := range d.CDI {
			held.CdiDevices = append(held.CdiDevices, &api.CDIDevice{Name: name})
		}
		out.ClaimResources = append(out.ClaimResources, held)
	}
	return out
}
