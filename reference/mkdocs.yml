# scripts/reference writes the pages, one for each public module.
site_name: shardwire API reference
docs_dir: ../build/reference-pages
strict: true
validation: {anchors: warn, unrecognized_links: warn}
theme:
  name: readthedocs
  highlightjs: false  # The pages load nothing from the network.
use_directory_urls: false
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [../python]
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [python_names.py]
            filters: ["!^_"]
            heading_level: 1
            inherited_members: true
            line_length: 80
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
