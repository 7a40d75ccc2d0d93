package device

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"deckhand/internal/backoff"
)

// watch follows a plugin's devices. One that came by kubelet.sock ends with its
// stream; one that pluginwatcher found lasts as long as its socket.
func (r *Registry) watch(ctx context.Context, name v1.ResourceName, p *plugin) {
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.dropLocked(name, func(other *plugin) bool { return other == p })
	}()
	var retry backoff.Exponential
	for {
		err := r.listAndWatch(ctx, name, p)
		if ctx.Err() == nil {
			klog.FromContext(ctx).Info("Lost a device plugin", "cause", err)
		}
		r.publish(ctx, name, p, List{Presence: Lost})
		if p.socket == "" || !retry.Wait(ctx) {
			return
		}
	}
}

// listAndWatch publishes each list that a plugin sends, and returns why the stream ended.
func (r *Registry) listAndWatch(ctx context.Context, name v1.ResourceName, p *plugin) error {
	stream, err := p.ListAndWatch(ctx, &api.Empty{})
	if err != nil {
		return err
	}
	for {
		reply, err := stream.Recv()
		if err != nil {
			return err
		}
		r.publish(ctx, name, p, List{Present, fromList(reply.Devices)})
	}
}

func byID(a, b Device) int { return strings.Compare(a.ID, b.ID) }

// fromList sorts a plugin's devices. Of two with the same ID, it keeps the first.
func fromList(list []*api.Device) []Device {
	devices := make([]Device, len(list))
	for i, d := range list {
		devices[i] = Device{ID: d.GetID(), Healthy: d.GetHealth() == api.Healthy}
		for _, node := range d.GetTopology().GetNodes() {
			devices[i].Nodes = append(devices[i].Nodes, int(node.GetID()))
		}
		slices.Sort(devices[i].Nodes)
		devices[i].Nodes = slices.Compact(devices[i].Nodes)
	}
	slices.SortStableFunc(devices, byID)
	return slices.CompactFunc(devices, func(a, b Device) bool { return a.ID == b.ID })
}

// publish notes what p has said, and gives the resource the list of the plugin that now serves it.
func (r *Registry) publish(ctx context.Context, name v1.ResourceName, p *plugin, said List) {
	r.mu.Lock()
	if p.replaced || p.list.Presence == Lost && said.Presence == Lost { // Neither is news of the resource.
		r.mu.Unlock()
		return
	}
	p.list = said
	old, known := r.inventory[name]
	var list List
	if serving := r.servingLocked(name); serving != nil {
		list = serving.list
	} else {
		list = List{Lost, slices.Clone(old.Devices)}
		for i := range list.Devices {
			list.Devices[i].Healthy = false
		}
	}
	same := old.Presence == list.Presence && slices.EqualFunc(old.Devices, list.Devices, func(a, b Device) bool {
		return a.ID == b.ID && a.Healthy == b.Healthy && slices.Equal(a.Nodes, b.Nodes)
	})
	if r.closed || same || !known && list.Presence == Lost {
		r.mu.Unlock()
		return
	}
	r.setListLocked(name, list)
	if list.Presence == Lost {
		r.expireLaterLocked(ctx, name)
	} else {
		r.cancelExpiryLocked(name)
	}
	r.mu.Unlock()
	r.saveNames(ctx)
	r.options.OnChange()
}

func (r *Registry) cancelExpiryLocked(name v1.ResourceName) {
	if timer := r.expiries[name]; timer != nil {
		timer.Stop()
		delete(r.expiries, name)
	}
}

// expireLaterLocked forgets a resource unless its plugin comes back. While a pod asks
// for it, only its capacity goes: a forgotten resource is no longer waited for,
// and the pod would start without its devices.
func (r *Registry) expireLaterLocked(ctx context.Context, name v1.ResourceName) {
	var timer *time.Timer
	timer = time.AfterFunc(capacityGrace, func() {
		changed := false
		// ifDue runs change under the lock, unless this timer has been cancelled or has done its work.
		ifDue := func(change func()) {
			r.mu.Lock()
			defer r.mu.Unlock()
			if r.expiries[name] == timer && !r.closed {
				change()
			}
		}
		r.options.UnlessRequested(name, func() {
			ifDue(func() {
				delete(r.expiries, name)
				r.inventory = maps.Clone(r.inventory)
				delete(r.inventory, name)
				changed = true
			})
		})
		ifDue(func() {
			changed = len(r.inventory[name].Devices) > 0
			r.setListLocked(name, List{Presence: Lost})
			r.expireLaterLocked(ctx, name)
		})
		if changed {
			r.saveNames(ctx)
			r.options.OnChange()
		}
	})
	r.expiries[name] = timer
}
