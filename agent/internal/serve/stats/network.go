package stats

import (
	"context"
	"os"
	"slices"
	"strings"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/internal/usage"
)

// maxPodInterfaces bounds a pod's series. One with NET_ADMIN can make any number of interfaces.
const maxPodInterfaces = 256

// interfaces reads a process's network, without loopback and the node's ends of pods' links.
func (c *Collector) interfaces(pid int) []usage.Interface {
	all, _ := c.options.Proc.Interfaces(pid)
	return slices.DeleteFunc(all, func(i usage.Interface) bool {
		return i.Name == "lo" || strings.HasPrefix(i.Name, "veth") || strings.HasPrefix(i.Name, "docker")
	})
}

// networks returns the interfaces of the node, and of each pod in turn.
func (c *Collector) networks(ctx context.Context, r *snapshot) (node []usage.Interface, pods [][]usage.Interface) {
	node = c.interfaces(os.Getpid())
	pods = make([][]usage.Interface, len(r.pods))
	var requested []int
	for i, p := range r.pods {
		if p.Pod.Spec.HostNetwork {
			pods[i] = node
			continue
		}
		if pid := c.processOf(p); pid != 0 {
			all := c.interfaces(pid)
			pods[i] = all[:min(len(all), maxPodInterfaces)]
		}
		if len(pods[i]) == 0 {
			requested = append(requested, i)
			p.sandbox.sandboxStats.start(ctx, time.Second, func(ctx context.Context) (*cri.PodSandboxStatsResponse, error) {
				return c.options.Runtime.PodSandboxStats(ctx, &cri.PodSandboxStatsRequest{PodSandboxId: p.SandboxID})
			})
		}
	}
	for _, i := range requested {
		reply, _ := r.pods[i].sandbox.sandboxStats.wait(ctx)
		network := reply.GetStats().GetLinux().GetNetwork()
		for _, n := range append([]*cri.NetworkInterfaceUsage{network.GetDefaultInterface()}, network.GetInterfaces()...) {
			if n != nil && !slices.ContainsFunc(pods[i], func(known usage.Interface) bool { return known.Name == n.GetName() }) {
				pods[i] = append(pods[i], usage.Interface{
					Name:     n.GetName(),
					Received: usage.Traffic{Bytes: n.GetRxBytes().GetValue(), Errors: n.GetRxErrors().GetValue()},
					Sent:     usage.Traffic{Bytes: n.GetTxBytes().GetValue(), Errors: n.GetTxErrors().GetValue()},
				})
			}
		}
	}
	return node, pods
}
