from secagg.cli.main import main

raise SystemExit(main())
