name: deckhand-kubelet
version: ${VERSION}
release: ${RELEASE}
arch: all
section: admin
maintainer: The Deckhand authors
license: Apache-2.0
description: |-
  Deckhand under the kubelet's name
  kubeadm, Longhorn and others look for a program, a process and a unit named kubelet.
conflicts: [kubelet]
overrides:
  deb:
    # The kubelet's package holds the CNI plugins in place. Without this they would be removed as unused.
    depends: [deckhand, kubernetes-cni | containernetworking-plugins]
    provides: ["kubelet (= ${KUBERNETES})"]
    replaces: [kubelet]
  rpm:
    depends: [deckhand, (kubernetes-cni or containernetworking-plugins)]
    provides: ["kubelet = ${KUBERNETES}"]
    scripts:
      preinstall: hooks/replacing-kubelet
contents:
- {src: deckhand, dst: /usr/bin/kubelet, type: symlink}
- {src: kubelet.service, dst: /usr/lib/systemd/system/kubelet.service}
# These take over the kubelet's files of flags. Their text is its own, so that an edited one stays with no question.
- {src: kubelet.env, dst: /etc/default/kubelet, type: config|noreplace, packager: deb}
- {src: kubelet.env, dst: /etc/sysconfig/kubelet, type: config|noreplace, packager: rpm}
- {dst: /etc/kubernetes/manifests, type: dir}
scripts:
  postinstall: hooks/installed
  preremove: hooks/removing-kubelet
  postremove: hooks/removed
rpm:
  buildhost: localhost
  scripts:
    posttrans: hooks/replaced-kubelet
